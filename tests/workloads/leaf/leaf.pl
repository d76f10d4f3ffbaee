sub leaf {
    my $end = (times)[0] + 0.5;
    while ((times)[0] < $end) { for (1 .. 10000) { } }
}
sub caller_of_leaf { leaf() }
caller_of_leaf();
