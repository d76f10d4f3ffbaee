<?php
function get_user_seconds() {
    $usage = getrusage();
    return $usage['ru_utime.tv_sec'] + $usage['ru_utime.tv_usec'] / 1e6;
}

function leaf() {
    for ($end = get_user_seconds() + 0.5; get_user_seconds() < $end;)
        for ($i = 0; $i < 10000; $i++);
}

function caller_of_leaf() {
    leaf();
}

caller_of_leaf();
