# Enters and leaves subs in every way, in a tight loop. The file name of each sub is its own name.
use strict;
use List::Util 'first';
require DynaLoader;

my ($native, $seconds) = @ARGV;
my $library = DynaLoader::dl_load_file($native);
DynaLoader::dl_install_xsub('Native::call', DynaLoader::dl_find_symbol($library, 'native_call'));

#line 1 "leaf"
sub leaf { 1 }
#line 1 "jumps"
sub jumps { goto &leaf }
#line 1 "order"
sub order { $a <=> $b }
#line 1 "predicate"
sub predicate { !leaf() }
#line 1 "inner"
sub inner { leaf() }
#line 1 "dies"
sub dies { die "caught\n" }
#line 1 "middle"
sub middle {
    for (1 .. 20) {
        leaf();
        jumps();
        Native::call(\&inner, $_ % 2);
        my @sorted = sort order 3, 1, 2;
        &first(\&predicate, 1, 2);
        eval { for (1) { local $a; dies() } };
        eval { @sorted = sort { dies() } 1, 2 };
    }
}
#line 1 "outer"
sub outer { Native::call(\&middle, 0) for 1 .. 50 }
#line 1 "(main)"
outer() while (times)[0] < $seconds;
