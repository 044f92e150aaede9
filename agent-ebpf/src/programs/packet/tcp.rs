//! The control bits of TCP.

/// A packet of another protocol has none set, except that SCTP's opening and closing chunks count
/// as SYN and RST.
#[derive(Clone, Copy)]
pub struct TcpFlags(pub u8);

impl TcpFlags {
    const FIN: u8 = 0x01;
    const SYN: u8 = 0x02;
    const RST: u8 = 0x04;
    const ACK: u8 = 0x10;
    const CONTROL: u8 = Self::FIN | Self::SYN | Self::RST | Self::ACK;

    #[inline(always)]
    pub fn opens(self) -> bool {
        self.0 & Self::CONTROL == Self::SYN
    }

    #[inline(always)]
    pub fn of_sctp_chunk(kind: u8) -> Self {
        const INIT: u8 = 1;
        const ABORT: u8 = 6;
        const SHUTDOWN_COMPLETE: u8 = 14;
        Self(match kind {
            INIT => Self::SYN,
            ABORT | SHUTDOWN_COMPLETE => Self::RST,
            _ => 0,
        })
    }

    #[inline(always)]
    pub fn synchronizes(self) -> bool {
        self.0 & Self::SYN != 0
    }

    #[inline(always)]
    pub fn only_acknowledges(self) -> bool {
        self.0 & Self::CONTROL == Self::ACK
    }

    #[inline(always)]
    pub fn acknowledges(self) -> bool {
        self.0 & Self::ACK != 0
    }

    #[inline(always)]
    pub fn finishes(self) -> bool {
        self.0 & Self::FIN != 0
    }

    #[inline(always)]
    pub fn resets(self) -> bool {
        self.0 & Self::RST != 0
    }

    #[inline(always)]
    pub fn ends(self) -> bool {
        self.0 & (Self::FIN | Self::RST) != 0
    }
}
