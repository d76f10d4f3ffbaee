// Generates, runs and drops functions, while the collector moves and frees their code. caller_N
// calls generated_N, which is on line 1 + N % 5 of generated_N.js.
// Usage: node --expose-gc churn.js COUNT
"use strict";
const vm = require("vm");

for (let n = 0; n < Number(process.argv[2]); n++) {
	const body = "let s = 0; for (let i = 0; i < 200; i++) s = (s + i * x) | 0; return s;";
	const generated = vm.runInThisContext(
		`${"\n".repeat(n % 5)}(function generated_${n}(x) { ${body} })`,
		`generated_${n}.js`,
	);
	const caller = vm.runInThisContext(
		`(function caller_${
			n}(f) { let s = 0; for (let i = 0; i < 5000; i++) s ^= f(i); return s; })`,
	);
	caller(generated);
	if (n % 10 === 0)
		globalThis.gc();
}
