// A mock of a libperl built without threads, which no tested distribution ships. It spins in one
// sub, with structs laid out by Perl's own headers. With -DPROGRAM, an executable that has copy
// relocations for two of the library's variables.
#include "config.h"
#undef USE_THREADS
#undef USE_ITHREADS
#undef MULTIPLICITY
#undef USE_REENTRANT_API
#ifdef USE_LONG_DOUBLE
#undef NVTYPE
#undef NVSIZE
#define NVTYPE long double
#define NVSIZE 16
#endif
#define PERL_CORE
#define PERL_NO_INLINE_FUNCTIONS
#include "EXTERN.h"
#include "perl.h"

#ifdef PROGRAM
int main(void)
{
	return perl_run(NULL) || !PL_curcop || !PL_curstackinfo;
}
#else
OP *PL_op;
COP *PL_curcop;
PERL_SI *PL_curstackinfo;
JMPENV *PL_top_env;
PL_RANDOM_STATE_TYPE PL_internal_random_state;
const U8 PL_revision = PERL_REVISION, PL_version = PERL_VERSION;
#ifdef USE_LONG_DOUBLE
const char PL_bincompat_options[] = " PERLIO_LAYERS USE_LONG_DOUBLE";
#else
const char PL_bincompat_options[] = " PERLIO_LAYERS";
#endif

static void *new_value(svtype type)
{
	SV *value = calloc(1, sizeof(*value));
	*value = (SV){ calloc(1, 256), 1, type, { calloc(1, 256) } };
	return value;
}

static HEK *new_name(const char *text)
{
	HEK *name = calloc(1, 256);
	HEK_LEN(name) = strlen(text);
	strcpy(HEK_KEY(name), text);
	return name;
}

static GV *new_glob(const char *name)
{
	GV *glob = new_value(SVt_PVGV);
	GvNAME_HEK(glob) = new_name(name);
	return glob;
}

static COP *new_statement(const char *glob, line_t line)
{
	OPSLAB *slab = calloc(1, 1024);
	slab->opslab_head = slab;
	COP *statement = (COP *)&slab->opslab_slots.opslot_op;
	*statement = (COP){ .op_ppaddr = (void *)new_statement,
			    .op_type = OP_NEXTSTATE,
			    .op_slabbed = 1,
			    .cop_line = line,
			    .cop_filegv = new_glob(glob) };
	while (OpSLAB(statement) != slab)
		slab->opslab_slots.opslot_offset++;
	return statement;
}

__attribute__((noinline)) int Perl_runops_standard(void)
{
	while (clock() < CLOCKS_PER_SEC / 5)
		continue;
	return 0;
}

int perl_run(PerlInterpreter *unused)
{
	HV *package = new_value(SVt_PVHV | SVf_OOK);
	HvAUX(package)->xhv_name_u.xhvnameu_name = new_name("Shop");
	GV *glob = new_glob("total");
	GvSTASH(glob) = package;
	PL_curcop = new_statement("_<Shop.pm", 12);
	CV *sub = new_value(SVt_PVCV);
	SvANY(sub)->xcv_gv_u.xcv_gv = glob;
	CvROOT(sub) = PL_op = (OP *)PL_curcop;

	static PERL_CONTEXT call;
	call.cx_type = CXt_SUB;
	call.blk_oldcop = new_statement("_<shop.pl", 3);
	call.blk_sub = (struct block_sub){ .retop = PL_op, .old_cxsubix = -1, .cv = sub };
	static PERL_SI stack = { .si_cxstack = &call, .si_type = PERLSI_MAIN };
	PL_curstackinfo = &stack;
	return Perl_runops_standard() != 0;
}
#endif
