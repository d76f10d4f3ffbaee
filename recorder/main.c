// bobbin-record: the privileged recorder, which `bobbin record` executes.
#include <fcntl.h>

#include "recorder/recorder.h"

int main(int argc, char **argv)
{
	static struct config config;
	static struct recorder recorder;

	// Open /dev/null on any closed standard stream, so that no later open() reuses its
	// descriptor.
	for (int fd = 0; fd <= STDERR_FILENO; fd++)
		if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR | O_CLOEXEC) < 0)
			return EXIT_FAILURE;

	int status = config_parse(argc, argv, &config);
	if (status)
		return status;
	if (recorder_start(&recorder, &config) < 0)
		return EXIT_FAILURE;
	return config.check ? EXIT_SUCCESS : recorder_run(&recorder);
}
