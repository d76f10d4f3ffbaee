// x86-64 functions without CFI or symbols, which run in place or from anonymous memory. Their
// callers leave a stale frame pointer in rbp, and stale return addresses below the stack pointer.
//
// Usage: no_rules in_place|generated FUNCTION
#include <alloca.h>
#include <string.h>
#include <sys/mman.h>

#include "../spin.h"

typedef void function(void (*work)(void));
extern const char __start_bare[], __stop_bare[];

// Each loop is short, so that samples also interrupt the prologue and the epilogue.
__asm__(".macro function name\n"
	".pushsection .data\n"
	"\\name: .quad 9f\n"
	".popsection\n"
	".p2align 4, 0xcc\n"
	"9:\n"
	".endm\n"
	".macro delay\n"
	"	mov $20, %ecx\n"
	"8:	dec %ecx\n"
	"	jnz 8b\n"
	".endm\n"
	".section bare, \"ax\"\n"

	"function frameless\n"
	"	delay\n"
	"	ret\n"

	"function no_frame_pointer\n"
	"	push %rbp\n"
	"	sub $96, %rsp\n"
	"	mov %rdi, %rbp\n"
	"	mov $3, %eax\n"
	"1:	dec %eax\n" // the loop's exit is neither its last branch nor a forward one
	"	jnz 2f\n"
	"	call *%rbp\n"
	"	add $96, %rsp\n"
	"	pop %rbp\n"
	"	ret\n"
	"2:	delay\n"
	"	jmp 1b\n"

	"function frame_pointer\n"
	"	push %rbp\n"
	"	mov %rsp, %rbp\n"
	"	mov $96, %eax\n"
	"	sub %rax, %rsp\n"
	"	delay\n"
	"	call *%rdi\n"
	"	leave\n"
	"	ret\n"

	"function sp_in_register\n"
	"	sub $24, %rsp\n"
	"	mov %rbx, (%rsp)\n"
	"	mov %rbp, 8(%rsp)\n"
	"	mov %rsp, %rbx\n"
	"	sub $200, %rsp\n"
	"	and $-256, %rsp\n"
	"	xor %ebp, %ebp\n"
	"	delay\n"
	"	call *%rdi\n"
	"	mov %rbx, %rsp\n"
	"	mov (%rsp), %rbx\n"
	"	mov 8(%rsp), %rbp\n"
	"	add $24, %rsp\n"
	"	ret\n"

	"function sp_on_stack\n"
	"	mov %rsp, %rax\n"
	"	sub $200, %rsp\n"
	"	and $-64, %rsp\n"
	"	mov %rax, 64(%rsp)\n"
	"	xor %eax, %eax\n"
	"	delay\n"
	"	call *%rdi\n"
	"	mov 64(%rsp), %rsp\n"
	"	ret\n"

	"function subroutine\n"
	"	sub $24, %rsp\n"
	"	call 1f\n"
	"	add $24, %rsp\n"
	"	ret\n"
	"1:	popq 8(%rsp)\n"
	"	delay\n"
	"	delay\n"
	"	delay\n"
	"	mov 8(%rsp), %rdx\n"
	"	push %rdx\n"
	"	ret\n"

	"function tail_call\n"
	"	push %rdi\n"
	"	delay\n"
	"	pop %rax\n"
	"	jmp *%rax\n"

	"function inline_cache\n"
	"	sub $24, %rsp\n"
	"	call *%rdi\n"
	"	movabs $0x10000000000, %rdx\n" // CACHE_ADDRESS
	"	jmp *(%rdx)\n"
	"function cached_stub\n"
	"	add $24, %rsp\n"
	"	ret\n"

	"function callee_pops\n"
	"	sub $24, %rsp\n"
	"	call *%rdi\n"
	"	push %rax\n"
	"	push $1\n"
	"	call 1f\n"
	"	add $24, %rsp\n"
	"	ret\n"
	"1:	ret $16\n"

	// The only path to the return is through an indirect jump.
	"function dispatch_with_frame_pointer\n"
	"	push %rbp\n"
	"	mov %rsp, %rbp\n"
	"	sub $96, %rsp\n"
	"	lea 1f(%rip), %rax\n"
	"	mov %rax, -8(%rbp)\n"
	"	call *%rdi\n"
	"	jmp *-8(%rbp)\n"
	"1:	leave\n"
	"	ret\n"

	"function dispatch\n"
	"	sub $24, %rsp\n"
	"	call *%rdi\n"
	"	lea 1f(%rip), %rax\n"
	"	jmp *%rax\n"
	"1:	add $24, %rsp\n"
	"	ret\n"
	".text\n");

extern const char *const frameless,
	*const no_frame_pointer,
		*const frame_pointer,
			*const sp_in_register,
				*const sp_on_stack,
					*const subroutine,
						*const tail_call,
							*const dispatch_with_frame_pointer,
								*const dispatch;

extern const char *const inline_cache, *const cached_stub, *const callee_pops;

#define CACHE_ADDRESS ((void *)0x10000000000)

static function *volatile target;
static volatile int alloca_bytes = 64;

FRAME static void work(void)
{
	for (int i = 0; i < 20; i++)
		__asm__ volatile("");
}

FRAME static void leave_return_addresses(void (*callee)(void))
{
	callee();
}

FRAME static void inner(void)
{
	for (int i = 0; i < 10000; i++) {
		leave_return_addresses(work);
		target(work);
	}
}

FRAME static void middle(void)
{
	inner();
}

FRAME static void outer(void)
{
	char *volatile bytes = alloca(alloca_bytes); // requires a frame pointer
	bytes[0] = 0;
	middle();
}

int main(int argc, char **argv)
{
	const char *code = NULL;
#define SELECT(name) code = strcmp(argv[2], #name) ? code : name
	SELECT(frameless);
	SELECT(no_frame_pointer);
	SELECT(frame_pointer);
	SELECT(sp_in_register);
	SELECT(sp_on_stack);
	SELECT(subroutine);
	SELECT(tail_call);
	SELECT(callee_pops);
	SELECT(inline_cache);
	SELECT(dispatch_with_frame_pointer);
	SELECT(dispatch);
	if (strcmp(argv[1], "generated") == 0) {
		char *copy = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC,
				  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		memcpy(copy, __start_bare, __stop_bare - __start_bare);
		code = copy + (code - __start_bare);
	}
	target = (function *)code;
	const char **cache = mmap(CACHE_ADDRESS, 4096, PROT_READ | PROT_WRITE,
				  MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
	*cache = code + (cached_stub - inline_cache);

	void (*volatile indirect)(void) = outer;
	FOR_CPU_MS(100)
	indirect();
	return 0;
}
