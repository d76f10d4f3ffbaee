// Linked into the sanitized bobbin that `./dev sanitize` tests.
#include <sanitizer/lsan_interface.h>
#include <sys/prctl.h>

// LeakSanitizer reads /proc/self/task at exit, which the Landlock sandbox of `bobbin upload`
// denies. That sandbox is the only code that sets no_new_privs.
int __lsan_is_turned_off(void)
{
	return prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0) == 1;
}
