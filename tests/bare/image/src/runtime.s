# What the precompiled `core` expects from a C library and an unwinder.

.pushsection .text.runtime, "ax"
.global memcpy, memmove, memset, memcmp, bcmp, rust_eh_personality

memmove:
    cmp %rsi, %rdi
    jbe memcpy
    mov %rdi, %rax
    lea -1(%rdi, %rdx), %rdi
    lea -1(%rsi, %rdx), %rsi
    mov %rdx, %rcx
    std
    rep movsb
    cld
    ret

memcpy:
    mov %rdi, %rax
    mov %rdx, %rcx
    rep movsb
    ret

memset:
    mov %rdi, %r8
    mov %esi, %eax
    mov %rdx, %rcx
    rep stosb
    mov %r8, %rax
    ret

memcmp:
bcmp:
    mov %rdx, %rcx
    xor %eax, %eax                  # also sets ZF, for a length of 0
    repe cmpsb
    je 1f
    movzbl -1(%rdi), %eax
    movzbl -1(%rsi), %ecx
    sub %ecx, %eax
1:  ret

# Never called: panics do not unwind.
rust_eh_personality:
    ud2

.popsection
