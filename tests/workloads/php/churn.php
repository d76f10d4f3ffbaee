<?php
// Runs code with new names in memory just freed by code with names of the same length. The thread
// name is the number of the running generation.
//
// Under FPM, the query string is the number of a method. `churn.php COUNT` runs COUNT closures.

class A
{
}

function run(int $number, string $template): void
{
    $digits = sprintf('%04d', $number);
    $work = str_repeat("\n", $number % 5) . 'for ($i = 0; $i < 500000; $i++) { $last = $i; }';
    $path = getenv('CHURN_DIRECTORY') . "/generated_$digits.php";
    file_put_contents($path, '<?php ' . strtr($template, ['#' => $digits, 'WORK' => $work]));
    file_put_contents('/proc/self/comm', $digits);
    require $path;
}

if (PHP_SAPI === 'cli') {
    for ($number = 0; $number < $argv[1]; $number++) {
        run($number, '(function () { WORK })' . ($number % 2 ? '();' : '->call(new A);'));
    }
} else {
    run((int) $_SERVER['QUERY_STRING'], 'class C# { static function f#() { WORK } } C#::f#();');
    if (function_exists('opcache_reset')) {
        opcache_reset();
    }
    echo 'done';
}
