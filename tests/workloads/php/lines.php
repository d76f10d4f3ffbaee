<?php
// Spends equal time on lines 8 and 9, without a call that would make the VM save its opline.

function add(): int
{
    $a = $b = 1;
    for ($i = 0; $i < 6000000; $i++) {
        $a = $a + $i - $b + $i - $b + $i - $b - $a;
        $b = $b + $i - $a + $i - $a + $i - $a - $b & 1;
    }
    return $a;
}

function search(): void
{
    $text = str_repeat('shop cart item ', 2000);
    for ($i = 0; $i < 500; $i++) {
        preg_match('/(?:\w+ ){3}(\d|total)/', $text);
    }
}

add();
search();
