// An addon whose one export calls back into JavaScript. Node-API's types are all pointers.
#include <stddef.h>

int napi_get_cb_info(void *env, void *info, size_t *count, void **args, void **self, void **data);
int napi_call_function(void *env, void *self, void *callee, size_t count, void **args, void **ret);
int napi_create_function(void *env, const char *name, size_t length, void *(*call)(void *, void *),
			 void *data, void **ret);
void *napi_register_module_v1(void *env, void *exports);

static volatile int returns; // so that no call is a tail call

__attribute__((noipa)) static void native_inner(void *env, void *callee)
{
	napi_call_function(env, callee, callee, 0, NULL, NULL);
	returns++;
}

#ifdef CALLS_OPAQUELY
// Calls native_inner() through a frame that cannot be unwound (gaps/opaque.c).
void opaque_call(void (*function)(void));
static void *saved_env, *saved_callee;

static void call_saved(void)
{
	native_inner(saved_env, saved_callee);
}

#define native_inner(env, callee) (saved_env = env, saved_callee = callee, opaque_call(call_saved))
#endif

static void *native_outer(void *env, void *info)
{
	size_t count = 1;
	void *callee;
	napi_get_cb_info(env, info, &count, &callee, NULL, NULL);
	native_inner(env, callee);
	return NULL;
}

void *napi_register_module_v1(void *env, void *exports)
{
	napi_create_function(env, "", 0, native_outer, NULL, &exports);
	return exports;
}
