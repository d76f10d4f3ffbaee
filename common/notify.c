#include "common/notify.h"

#include <sys/socket.h>
#include <sys/un.h>

#include "common/clock.h"
#include "common/log.h"
#include "common/units.h"

static int connect_to_socket(const char *path)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	size_t size = strlen(path);
	if (size >= sizeof(address.sun_path))
		return -ENAMETOOLONG;
	memcpy(address.sun_path, path, size + 1);
	if (path[0] == '@') // the abstract namespace
		address.sun_path[0] = 0;

	_cleanup_close_ int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	if (fd < 0 || connect(fd, (struct sockaddr *)&address,
			      offsetof(struct sockaddr_un, sun_path) + size) < 0)
		return -errno;
	return take_fd(&fd);
}

void notifier_init(struct notifier *n)
{
	*n = (struct notifier){ .fd = -1 };
	const char *path = getenv("NOTIFY_SOCKET"), *watchdog = getenv("WATCHDOG_USEC");
	if (!path)
		return;

	int fd = connect_to_socket(path);
	if (fd < 0)
		log_warning("cannot connect to the service manager at %s: %s", path, strerror(-fd));
	else
		n->fd = fd;

	uint64_t limit_us;
	if (watchdog && parse_count(watchdog, &limit_us) == 0)
		n->interval_ns = limit_us * NS_PER_US / 4;

	unsetenv("NOTIFY_SOCKET");
	unsetenv("WATCHDOG_USEC");
	unsetenv("WATCHDOG_PID");
}

void notifier_deinit(struct notifier *n)
{
	closep(&n->fd);
}

void notifier_send(const struct notifier *n, const char *state)
{
	if (n->fd >= 0 && write(n->fd, state, strlen(state)) < 0)
		log_warning("cannot send %s to the service manager: %s", state, strerror(errno));
}

void notifier_keep_alive(struct notifier *n)
{
	if (!n->interval_ns)
		return;
	uint64_t now_ns = clock_ns(CLOCK_MONOTONIC);
	if (now_ns - n->last_keep_alive_ns < n->interval_ns)
		return;
	n->last_keep_alive_ns = now_ns;
	notifier_send(n, "WATCHDOG=1");
}
