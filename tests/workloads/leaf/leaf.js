function leaf()
{
	let sum = 0;
	for (const end = process.cpuUsage().user + 500000; process.cpuUsage().user < end;)
		for (let i = 0; i < 100000; i++)
			sum ^= i;
	return sum;
}

function caller_of_leaf()
{
	return leaf();
}

caller_of_leaf();
