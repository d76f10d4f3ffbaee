// An extension that calls back into Ruby. It needs no headers, so that one build serves any
// release.
typedef unsigned long VALUE;

VALUE rb_yield(VALUE value);
VALUE rb_define_module(const char *name);
void rb_define_singleton_method(VALUE object, const char *name, VALUE (*function)(VALUE),
				int count);

static volatile int returns; // so that no call is a tail call

__attribute__((noinline)) VALUE native_inner(VALUE self)
{
	VALUE result = rb_yield(self);
	returns++;
	return result;
}

VALUE native_outer(VALUE self)
{
	VALUE result = native_inner(self);
	returns++;
	return result;
}

void Init_native(void)
{
	rb_define_singleton_method(rb_define_module("Native"), "call", native_outer, 0);
}
