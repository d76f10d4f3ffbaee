// Consumes CPU time in each scenario, and prints V8's stack trace of each.
// Usage: scenarios.js ADDON MILLISECONDS
"use strict";
const fs = require("fs");
const vm = require("vm");
const callBack = require(process.argv[2]);

Error.stackTraceLimit = Infinity;
Error.prepareStackTrace = (_, sites) =>
	sites.filter((site) => site.getLineNumber() && !site.isAsync())
		.map((site) => [site.getFunctionName(), site.getFileName(), site.getLineNumber()]);

const stacks = [];
let milliseconds = 0;

function spin()
{
	if (!milliseconds)
		return 1;
	stacks.push(new Error().stack.slice(1));
	const start = process.cpuUsage();
	let sum = 0;
	for (let used = 0; used < 1000 * milliseconds;) {
		for (let i = 0; i < 50000; i++)
			sum = (sum + i) | 0;
		const usage = process.cpuUsage(start);
		used = usage.user + usage.system;
	}
	return sum;
}
// No compiler inlines a call of a proxy, so the callers' code never depends on what spin() does.
const work = new Proxy(spin, {});

function recurse(depth)
{
	if (depth === 0)
		return work();
	if (depth % 2)
		return recurse(depth - 1) + 1;
	return recurse(depth - 1) + 2;
}

function innermost()
{
	return work() + 1;
}

function middle(first)
{
	if (first)
		return innermost() + 1;
	return innermost() + 2;
}

function calledBack()
{
	work();
}

function between()
{
	callBack(calledBack);
}

class Shop
{
	constructor()
	{
		this.sum = work();
	}

	total()
	{
		return [ 1 ].map(function each() {
			return work();
		});
	}
}

function* produce()
{
	yield work();
}

const registry = {
	row : {}
};
registry.row.inferred = function() {
	return work();
};

function größe()
{
	return 合計𠮷();
}

function 合計𠮷()
{
	return work();
}

// Every kind of line break, in a source of many chunks, with a cons string as its name.
function compile(name, breaks, padding)
{
	const lines = `// ${padding}${breaks.join("")}`.repeat(1500);
	const source = `${lines}(function ${name}(f) {${breaks[0]}return f() + 1; })`;
	return vm.runInThisContext(source,
				   { filename : `/generated/${padding}/` + name, lineOffset : 7 });
}
const narrow = compile("narrow", [ "\r\n", "\n", "\r", " \n" ], "one byte é");
const wide = compile("wide", [ "\u2028", "\r\n", "\u2029", "\r" ], "two bytes \u0a0d\u200a");

// Enough constants that bytecode operands need the Wide prefix.
const long = vm.runInThisContext(
	`(function long(f, o) {\n${
		Array.from({ length : 300 }, (_, i) => `o.p${i};\n`).join("")}f();\no.q;\n})`,
	"long.js",
);

// Optimized code that depends on settings.step is deoptimized while it is on the stack.
const settings = {
	step : 1
};
function invalidateStep()
{
	if (milliseconds)
		settings.step = "another";
	return work();
}
const invalidate = new Proxy(invalidateStep, {});

function deoptimized()
{
	const sum = invalidate();
	return sum + settings.step;
}

function runScenarios(depth)
{
	recurse(depth);
	middle(true);
	middle(false);
	callBack(between);
	new Shop().total();
	produce().next();
	registry.row.inferred();
	größe();
	narrow(work);
	wide(work);
	long(work, registry);
	deoptimized();
}

function warmUp()
{
	for (let i = 0; i < 20000; i++)
		runScenarios(3);
}

warmUp();
milliseconds = Number(process.argv[3]);
runScenarios(500);

const maps = fs.readFileSync("/proc/self/maps", "utf8");
const files = [...new Set([...maps.matchAll(/ r-xp .* (\/.*)/g) ].map((match) => match[1])) ];
console.log(JSON.stringify({ pid : process.pid, stacks, files }));
