# Runs the script $ARGV[0], and interrupts it periodically with a signal handler that calls spin().
use strict;
use Time::HiRes qw(setitimer ITIMER_VIRTUAL);
BEGIN { require(__FILE__ =~ s/interrupt/spin/r) }

our $seconds = 0.001;
my $remaining = 100;
$SIG{VTALRM} = sub {
    spin();
    $remaining-- ? setitimer(ITIMER_VIRTUAL, 0.003) : exit;
};
setitimer(ITIMER_VIRTUAL, 0.003);
do $ARGV[0];
die $@;
