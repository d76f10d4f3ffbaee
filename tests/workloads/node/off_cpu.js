// Threads that block below many functions, indefinitely or repeatedly. Each prints its stack trace.
// Usage: off_cpu.js WARM_UP_ROUNDS (calls that do not block, to get the functions compiled)
"use strict";
const fs = require("fs");
const vm = require("vm");
const { Worker, isMainThread, workerData } = require("worker_threads");

Error.stackTraceLimit = Infinity;
Error.prepareStackTrace = (_, sites) =>
	sites.filter((site) => site.getLineNumber())
		.map((site) => [site.getFunctionName(), site.getFileName(), site.getLineNumber()]);

const cell = new Int32Array(new SharedArrayBuffer(4));
const blockingCalls = {
	reading : () => fs.readSync(0, Buffer.alloc(1)),
	forever : () => Atomics.wait(cell, 0, 0),
	briefly : () => Atomics.wait(cell, 0, 0, 20),
};
const { name, rounds } = workerData ?? { name : "reading", rounds : Number(process.argv[2]) };

function pause(shouldBlock)
{
	if (shouldBlock)
		fs.writeSync(1,
			     `${JSON.stringify({ name, stack : new Error().stack.slice(1) })}\n`);
	while (shouldBlock)
		blockingCalls[name]();
}

// Each function has a separate, large script, so that they share no memory pages.
let outermost = new Proxy(pause, {});
for (let n = 0; n < 60; n++) {
	const source =
		`${"\n".repeat(5000)}(next) => function link${n}(x) {\nreturn next(x) + 1; }`;
	outermost = vm.runInThisContext(source, `link${n}.js`)(outermost);
}

if (isMainThread)
	for (const other of ["forever", "briefly"])
		new Worker(__filename, { workerData : { name : other, rounds } });
for (let round = rounds; round >= 0; round--)
	outermost(round === 0);
