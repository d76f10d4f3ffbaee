// Leaks 200 MiB beside 3 GiB of churn, and prints its PID and RssAnon in bytes.
const fs = require("fs");
const MIB = 1 << 20, leaked = [];

function leak()
{
	for (let i = 0; i < 32; i++)
		leaked.push(Buffer.alloc(MIB / 16, 1));
}

function churn()
{
	return Buffer.alloc(32 * MIB, 2).length;
}

for (let i = 0; i < 100; i++) {
	churn();
	leak();
}
// A profile of resident memory includes garbage until it is collected. The second collection waits
// for the buffers of the first to be freed.
gc();
gc();
const anonymousKib = /RssAnon:\s*(\d+)/.exec(fs.readFileSync("/proc/self/status", "utf8"))[1];
fs.writeSync(1, `${process.pid} ${1024 * anonymousKib}\n`);
process.kill(process.pid, "SIGKILL"); // An orderly exit would free the leak.
