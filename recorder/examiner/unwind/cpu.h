// Architecture-specific constants of the examiner.
#pragma once

#include <elf.h>

#if defined(__x86_64__)
#define CPU_ELF_MACHINE EM_X86_64
#define CPU_SIGRETURN_CODE "\x0f\0\0\0\x0f\x05" // the operand of mov $15, %rax; syscall
#elif defined(__aarch64__)
#define CPU_ELF_MACHINE EM_AARCH64
#define CPU_SIGRETURN_CODE "\x68\x11\x80\xd2\x01\0\0\xd4" // mov x8, #139; svc #0
#endif
