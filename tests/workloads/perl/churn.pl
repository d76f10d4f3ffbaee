# Generates, runs and frees subs. The permanent sub caller_N calls generated_N and renamed_N.
# Prints the address of the first op of each generated sub.
use strict;
use B ();
use Sub::Util 'set_subname';

my ($count) = @ARGV;
sub work { my $n; $n += $_ for 1 .. 20_000 }

my @callers = map { eval "sub caller_$_ { \$_[0]->() } \\&caller_$_" } 1000 .. 999 + $count;
for my $n (1000 .. 999 + $count) {
    my $blank = "\n" x ($n % 5);
    my $generated = eval qq{#line 1 "generated_$n.pl"\npackage Generated;$blank sub generated_$n { main::work() } \\&generated_$n};
    print ${ B::svref_2object($generated)->START }, "\n";
    $callers[$n - 1000]->($generated);
    delete $Generated::{"generated_$n"};
    undef $generated;

    my $renamed = set_subname "Generated::renamed_$n", sub { work($n) };
    $callers[$n - 1000]->($renamed);
}
