# spin() prints the backtrace from caller() as one line of tab-separated names, files and line
# numbers, and then consumes $seconds of CPU time.
use strict;

our $seconds;
$| = 1;

sub spin {
    my ($depth, @stack) = (0);
    while (my (undef, $file, $line) = caller $depth++) {
        # caller() returns no name for a format.
        my $name = caller($depth) ? (caller $depth)[3] // 'main::REPORT' : '(main)';
        utf8::encode($name);
        push @stack, $name, $file, $line;
    }
    print STDOUT join("\t", @stack), "\n";
    my $end = (times)[0] + $seconds;
    while ((times)[0] < $end) { my $n; $n += $_ for 1 .. 5000 }
    0;
}
1;
