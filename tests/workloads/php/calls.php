<?php
// Enters and leaves calls of every kind in a tight loop.
//
// Usage: calls.php ROUNDS

function leaf(int $n): int
{
    $parts = [$n, "n$n"];
    return count($parts) + $n;
}

function produce(): Generator
{
    for ($i = 0; $i < 3; $i++) {
        yield leaf($i);
    }
}

function middle(int $n): int
{
    foreach (produce() as $value) {
        $n += $value;
    }
    return leaf($n);
}

function outer(int $rounds): void
{
    for ($i = 0; $i < $rounds; $i++) {
        array_map('middle', [1, 2, 3, 4]);
    }
}

outer((int) $argv[1]);
