//! Help for the kernel's verifier.

/// An index into a pair of IPv4 and IPv6 values. LLVM knows that a `bool` is 0 or 1, but the verifier
/// needs to see the mask.
#[inline(always)]
pub fn family(ipv6: bool) -> usize {
    core::hint::black_box(usize::from(ipv6)) & 1
}

/// Tells the compiler that `value` will be reached by looking it up in its map again, which the
/// verifier sometimes requires. It emits no instruction.
#[inline(always)]
pub fn expose<T>(value: *const T) {
    // SAFETY: the assembly is only a comment.
    unsafe { core::arch::asm!("/* {} */", in(reg) value, options(nostack)) };
}
