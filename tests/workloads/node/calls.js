// Enters and leaves functions and builtins in a tight loop. descend() recurses to a depth of DEPTH,
// and only the innermost call runs the statement on line 17.
// Usage: calls.js MILLISECONDS
"use strict";
const DEPTH = 3;
const rows = [ "a", "b", "c" ];
const table = new Map(rows.map((row) => [row, 1]));

function leaf(row)
{
	return table.get(row);
}

function descend(depth, f)
{
	if (depth === 0)
		return rows.map(f).length;
	return descend(depth - 1, f) + 1;
}

function outer(functions)
{
	for (let i = 0; i < 20000; i++)
		descend(DEPTH, functions[i & 3]);
}

const functions = [ leaf, Math.abs, String, leaf.bind(null) ];
const start = process.cpuUsage();
while (process.cpuUsage(start).user < 1000 * Number(process.argv[2]))
	outer(functions);
