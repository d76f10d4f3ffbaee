// Type-checks TypeScript's own declarations and those of its standard library.
// Usage: compile.js TYPESCRIPT_DIRECTORY ROUNDS
"use strict";
const [directory, rounds] = process.argv.slice(2);
const ts = require(directory);

for (let round = 0; round < Number(rounds); round++) {
	const options = {
		noEmit : true,
		strict : true,
		target : ts.ScriptTarget.ES2020,
		types : []
	};
	ts.getPreEmitDiagnostics(ts.createProgram([ `${directory}/lib/typescript.d.ts` ], options));
}
