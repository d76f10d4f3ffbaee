<?php
// Consumes CPU time in each scenario, and prints the debug_backtrace() of each.
//
// Usage: scenarios.php SECONDS_PER_SCENARIO

namespace Shop;

$stacks = [];

function get_cpu_seconds(): float
{
    $usage = getrusage();
    return $usage['ru_utime.tv_sec'] + $usage['ru_utime.tv_usec'] / 1e6;
}

// Each backtrace entry has a function's name, and the file and line of its call site.
function get_callers(array $trace): array
{
    $frames = [];
    foreach ($trace as $i => $entry) {
        $caller = $trace[$i + 1] ?? ['function' => '{main}'];
        $class = isset($caller['class']) ? explode("\0", $caller['class'])[0] . '::' : '';
        $frames[] = [$class . $caller['function'], $entry['file'] ?? null, $entry['line'] ?? null];
    }
    return $frames;
}

function spin(): int
{
    $GLOBALS['stacks'][] = get_callers(debug_backtrace(DEBUG_BACKTRACE_IGNORE_ARGS));
    $end = get_cpu_seconds() + $GLOBALS['argv'][1];
    do {
        for ($i = $sum = 0; $i < 20000; $i++) {
            $sum = ($sum + $i * $i) % 1000;
        }
    } while (get_cpu_seconds() < $end);
    return $sum;
}

function recurse(int $depth): int
{
    return $depth ? 1 + recurse($depth - 1) : spin();
}

function called_back(): int
{
    return spin();
}

function between(): array
{
    return array_map('Shop\called_back', [1]);
}

function calls_out(): array
{
    return array_filter([1], 'Shop\between');
}

function produce(): \Generator
{
    yield spin();
}

function delegate(int $depth): \Generator
{
    if ($depth % 2) {
        yield from delegate($depth - 1);
    } else {
        yield from $depth ? delegate($depth - 1) : produce();
    }
}

trait Priced
{
    public function price(): int
    {
        return spin();
    }
}

class Item
{
    use Priced;

    public static function make(): self
    {
        spin();
        return new static();
    }
}

class Cart extends Item
{
    public function __get(string $name): int
    {
        return spin();
    }

    public function __call(string $name, array $arguments): int
    {
        return spin();
    }

    public function __toString(): string
    {
        return (string) spin();
    }

    public function total(): int
    {
        $nested = function (): int {
            return spin();
        };
        return $nested();
    }
}

class Receipt
{
    public function __destruct()
    {
        spin();
    }
}

function catches(): void
{
    try {
        [new Receipt(), intdiv(1, $GLOBALS['argc'] - 2)];
    } catch (\Error $error) {
    }
}

function café(): int
{
    return 計算();
}

function 計算(): int
{
    return spin();
}

function in_fibers(): void
{
    $outer = new \Fiber(function (): void {
        spin();
        \Fiber::suspend();
        (new \Fiber('Shop\between'))->start();
    });
    $outer->start();
    $outer->resume();
}

recurse(500);
calls_out();
foreach (delegate(3) as $value) {
}
produce()->current();
$cart = Cart::make();
$cart->price();
$cart->missing;
$cart->absent();
$cart->total();
$text = implode(',', [$cart]);
(new class {
    public function __invoke(): int
    {
        return spin();
    }
})();
catches();
café();
require __DIR__ . '/included.php';
if (PHP_VERSION_ID >= 80100) {
    in_fibers();
}

$maps = file_get_contents('/proc/self/maps');
preg_match_all('~ r-xp .* (/.*)~', $maps, $files);
echo json_encode(['stacks' => $stacks, 'files' => array_values(array_unique($files[1]))]);
