// XSUBs that call back into Perl. With -DEMBED, a program that embeds Perl and registers them.
#define PERL_NO_GET_CONTEXT
#include "EXTERN.h"
#include "perl.h"

#include "XSUB.h"

static volatile int calls;

__attribute__((noinline)) void native_inner(pTHX_ SV *sub, int flags)
{
	PUSHMARK(PL_stack_sp);
	call_sv(sub, G_VOID | G_DISCARD | flags);
	calls++;
}

// Arguments: a sub, and whether to catch its exceptions.
XS(native_call)
{
	dXSARGS;
	native_inner(aTHX_ ST(0), SvTRUE(ST(1)) ? G_EVAL : 0);
	XSRETURN_EMPTY;
}

XS(native_evaluate)
{
	dXSARGS;
	eval_sv(ST(0), G_VOID | G_DISCARD);
	XSRETURN_EMPTY;
}

#ifdef OWN_LOOP
// Keeps the interpreter in neither rbx nor rbp, as builds with probes and frame pointers do.
int Perl_runops_standard(pTHX)
{
	register long reserved __asm__("rbx") = 0;
	do
		__asm__ volatile("" : "+r"(reserved));
	while ((PL_op = PL_op->op_ppaddr(aTHX)));
	PERL_ASYNC_CHECK();
	return 0;
}
#endif

#ifdef EMBED
static void add_subs(pTHX)
{
	newXS("Native::call", native_call, __FILE__);
	newXS("Native::evaluate", native_evaluate, __FILE__);
}

// Each ";" in argv starts the arguments of a new interpreter.
int main(int argc, char **argv, char **env)
{
	PERL_SYS_INIT3(&argc, &argv, &env);
	int status = 0;
	for (int first = 0, end = 1; first < argc; first = end++) {
		while (end < argc && strcmp(argv[end], ";"))
			end++;
		PerlInterpreter *my_perl = perl_alloc();
		perl_construct(my_perl);
		PL_exit_flags |= PERL_EXIT_DESTRUCT_END;
		PL_perl_destruct_level = 1;
		if (!perl_parse(my_perl, add_subs, end - first, argv + first, NULL))
			perl_run(my_perl);
		status |= perl_destruct(my_perl);
		perl_free(my_perl);
	}
	PERL_SYS_TERM();
	return status;
}
#endif
