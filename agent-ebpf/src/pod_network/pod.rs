//! The entries of the map of local pods. The plugin that writes them includes this file.

/// In network order. An IPv4 address is mapped into IPv6.
pub type Address = [u32; 4];

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Pod {
    /// The index of the host's end of the veth.
    pub link: u32,
    /// The pod's MAC address and then the host's, as a frame for the pod starts.
    pub macs: [[u8; 6]; 2],
}
