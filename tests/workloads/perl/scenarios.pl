# Consumes CPU time in each scenario. Usage: scenarios.pl NATIVE_LIBRARY SECONDS_PER_SCENARIO
use strict;
use warnings;
no warnings qw(once recursion);
use utf8;
use feature 'signatures';
no warnings 'experimental::signatures';

our ($native, $seconds);
BEGIN { ($native, $seconds) = @ARGV; require(__FILE__ =~ s/scenarios/spin/r) }

BEGIN { spin() }

package Shop::Cart {
    use overload '+' => sub { main::spin() }, fallback => 1;
    sub new ($class) { bless {}, $class }
    sub total ($self) { for my $i (1) { while (1) { main::spin(); last } } }
    sub TIESCALAR { bless [], 'Shop::Tied' }
    sub Shop::Tied::FETCH { main::spin() }
    sub Shop::Doomed::DESTROY { main::spin() }
    sub AUTOLOAD { main::spin() }
    sub DESTROY { }
}
Shop::Cart->new->total;
Shop::Cart->missing;
my $sum = Shop::Cart->new + 1;
tie my $tied, 'Shop::Cart';
$sum = $tied;
{ my $doomed = bless [], 'Shop::Doomed' }

sub café { spin() }
sub 店::計算 { café() }
店::計算();

sub recurse ($n) { $n ? recurse($n - 1) : spin() }
recurse(500);

sub branches ($n) {
    if ($n == 0) {
        spin();
    } elsif ($n == 1) {
        if ($n) {
            spin();
        }
    } else {
        spin();
    }
}
branches($_) for 0 .. 2;

my sub lexical { spin() }
lexical();
sub anonymous ($name) { sub { local *__ANON__ = $name; spin() } }
anonymous($_)->() for qw(first second);
sub { spin() }->();
sub jumps { goto &goto_target }
sub goto_target { spin() }
jumps();

sub evals {
    eval {
        eval "1;\nspin(); 1" or die;
        eval { die "caught\n" };
        spin();
    };
}
evals();
{
    local @INC = sub { \"sub Generated::load { main::spin() }\nGenerated::load();\nBEGIN { main::spin() } 1" };
    require Generated;
}
#line 70 "template.tt"
sub templated { spin() }
#line 90 "scenarios.pl"
templated();

sub by_spinning { spin() }
sub compare { spin() }
sub sorts {
    my @sorted = sort by_spinning 1, 2;
    @sorted = sort { compare() } 1, 2;
    @sorted = sort {
        eval { compare() };
        compare();
    } 1, 2;
}
sorts();

sub patterns {
    (my $text = 'a') =~ s/a/spin()/e;
    'a' =~ /a(?{ spin() })/;
    my $pattern = qr/a(?{ spin() })/;
    'a' =~ $pattern;
}
patterns();

sub handlers {
    local $SIG{USR1} = sub { spin() };
    kill USR1 => $$;
    local $SIG{__WARN__} = sub { spin() };
    warn;
}
handlers();

format REPORT =
@<
spin()
.
open REPORT, '>', '/dev/null' or die;
write REPORT;

eval <<'END' or die $@ if $] >= 5.036;
use feature qw(try defer);
no warnings;
sub modern { defer { compare(); } try { spin() } catch ($e) { } }
modern();
1
END

sub called_back { eval { spin() }; spin() }
sub between { Native::call(\&called_back, 0) }
sub calls_out { Native::call(\&between, 1) }
sub from_string { spin() }

if (eval { require List::Util }) {
    require DynaLoader;
    my $library = DynaLoader::dl_load_file($native) or die DynaLoader::dl_error();
    for (qw(call evaluate)) {
        DynaLoader::dl_install_xsub("Native::$_", DynaLoader::dl_find_symbol($library, "native_$_"));
    }
    List::Util::first(sub { compare() }, 1);
    require Sub::Util;
    Sub::Util::set_subname("Renamed::$_", sub { $sum = spin() })->() for qw(one two);
}
if (defined &Native::call) {
    calls_out();
    Native::evaluate('from_string()');
}

sub in_thread { eval { spin() } }
if (eval { require threads }) {
    $_->join for map { threads->create(\&in_thread) } 1, 2;
}

sub in_child { spin() }
if (fork) { wait } else { in_child(); exec 'true' }

END { spin() }
