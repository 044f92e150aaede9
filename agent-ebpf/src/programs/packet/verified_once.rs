//! Functions on a frame that the verifier checks only once.

/// Defines a function that the verifier checks once, and not again on each path that calls it. That
/// keeps the programs within the verifier's limit, and an agent's start short.
///
/// The function takes a frame, then references to plain data, then a number after a semicolon. Its
/// result must be one byte. The macro exports one copy for XDP and one for TC, as the verifier checks
/// only exported functions by themselves. It takes each of their pointers for one that may be null,
/// and lets them return only a number.
macro_rules! verified_once {
    ($(#[$doc:meta])* $visibility:vis fn $name:ident<F: Frame>(
        $frame:ident: F $(, $pointer:ident: $reference:ty)* $(; $number:ident: $kind:ty)?
    ) -> $result:ty $body:block) => {
        $(#[$doc])*
        #[inline(always)]
        #[allow(
            unnecessary_transmutes,
            clippy::transmute_ptr_to_ref,
            clippy::transmute_int_to_bool,
            clippy::useless_transmute,
            reason = "one conversion serves every type"
        )]
        $visibility fn $name<F: Frame>($frame: F $(, $pointer: $reference)* $(, $number: $kind)?) -> $result {
            use core::mem::transmute;

            use aya_ebpf::bindings::{__sk_buff, xdp_md};

            #[inline(always)]
            fn body<F: Frame>($frame: F $(, $pointer: $reference)* $(, $number: $kind)?) -> $result $body

            verified_once!(@export $name in_xdp(xdp_md, XdpFrame) [$($pointer: $reference),*] [$($number: $kind)?] $result);
            verified_once!(@export $name in_tc(__sk_buff, Skb) [$($pointer: $reference),*] [$($number: $kind)?] $result);
            let context = $frame.context();
            // SAFETY: no reference is null, so the number is one that was made from a result.
            unsafe {
                $(let $pointer = transmute::<$reference, *mut _>($pointer);)*
                let result = match F::IS_XDP {
                    true => in_xdp(context.cast() $(, $pointer)* $(, $number)?),
                    false => in_tc(context.cast() $(, $pointer)* $(, $number)?),
                };
                transmute::<u8, $result>(result as u8)
            }
        }
    };
    (@export $name:ident $hook:ident($context:ty, $frame:ident)
        [$($pointer:ident: $reference:ty),*] [$($number:ident: $kind:ty)?] $result:ty
    ) => {
        #[unsafe(export_name = concat!(stringify!($name), "_", stringify!($hook)))]
        #[inline(never)]
        unsafe extern "C" fn $hook(
            context: *mut $context
            $(, $pointer: *mut <$reference as core::ops::Deref>::Target)* $(, $number: $kind)?
        ) -> u32 {
            $(if $pointer.is_null() { return 0; })*
            // SAFETY: the context is a frame's, and each pointer was made from a reference of this type.
            unsafe {
                let frame = $crate::packet::$frame::from_raw(context);
                let result = body(frame $(, transmute::<*mut _, $reference>($pointer))* $(, $number)?);
                transmute::<$result, u8>(result).into()
            }
        }
    };
}
