//! Copies to and from a packet, whose headers are not aligned.
//!
//! The kernel allows unaligned access to packets on the architectures that we run on. LLVM would
//! compile `read_unaligned` to a load for each byte, so these copies are in assembly.

use core::arch::asm;
use core::mem::MaybeUninit;

/// A value on the stack, which the verifier lets a program copy in words only if it is aligned.
#[repr(C, align(8))]
#[derive(Clone, Copy)]
pub struct Aligned<T>(pub T);

/// Calls `$copy!(type, offset)` for each of the fewest pieces that make up a `$value`.
macro_rules! for_each_piece {
    ($value:ty, $copy:ident) => {
        const { assert!(size_of::<$value>() < 48) };
        for_each_piece!(@words $value, $copy, 0 8 16 24 32);
        for_each_piece!(@rest $value, $copy, u32 u16 u8);
    };
    (@words $value:ty, $copy:ident, $($offset:literal)*) => {$(
        if size_of::<$value>() >= $offset + 8 {
            $copy!(u64, $offset);
        }
    )*};
    (@rest $value:ty, $copy:ident, $($piece:ident)*) => {$(
        if size_of::<$value>() & size_of::<$piece>() != 0 {
            $copy!($piece, size_of::<$value>() & !(2 * size_of::<$piece>() - 1));
        }
    )*};
}

/// # Safety
/// `from` must be readable, and hold a valid `T`.
#[inline(always)]
pub unsafe fn read<T: Copy>(from: *const T) -> T {
    let mut value = MaybeUninit::<Aligned<T>>::uninit();
    macro_rules! load {
        ($piece:ident, $offset:expr) => {
            let bits: u64;
            // SAFETY: the piece lies within both values, and is aligned in ours.
            unsafe {
                asm!(
                    concat!("{bits} = *(", stringify!($piece), " *)({from} + {OFFSET})"),
                    bits = lateout(reg) bits,
                    from = in(reg) from,
                    OFFSET = const $offset,
                    options(pure, readonly, nostack),
                );
                value.as_mut_ptr().byte_add($offset).cast::<$piece>().write(bits as $piece);
            }
        };
    }
    for_each_piece!(T, load);
    // SAFETY: the pieces cover the value.
    unsafe { value.assume_init().0 }
}

/// # Safety
/// `to` must be writable, and `T` must have no padding.
#[inline(always)]
pub unsafe fn write<T: Copy>(to: *mut T, value: T) {
    let value = Aligned(value);
    macro_rules! store {
        ($piece:ident, $offset:expr) => {
            // SAFETY: the piece lies within both values, and is aligned in ours.
            unsafe {
                let bits = (&raw const value).byte_add($offset).cast::<$piece>().read();
                asm!(
                    concat!("*(", stringify!($piece), " *)({to} + {OFFSET}) = {bits}"),
                    bits = in(reg) u64::from(bits),
                    to = in(reg) to,
                    OFFSET = const $offset,
                    options(nostack),
                );
            }
        };
    }
    for_each_piece!(T, store);
}
