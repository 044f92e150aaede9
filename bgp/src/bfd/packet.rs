//! The control packet (RFC 5880, 4.1).

use std::time::Duration;

const VERSION: u8 = 1;
const POLL: u8 = 0x20;
const FINAL: u8 = 0x10;
const CONTROL_PLANE_INDEPENDENT: u8 = 0x08;
const AUTHENTICATED: u8 = 0x04;
const DEMAND: u8 = 0x02;
const MULTIPOINT: u8 = 0x01;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BfdState {
    AdminDown,
    Down,
    Init,
    Up,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Diagnostic(pub u8);

impl Diagnostic {
    pub const NONE: Self = Self(0);
    pub const DETECTION_TIME_EXPIRED: Self = Self(1);
    pub const NEIGHBOUR_SIGNALLED_DOWN: Self = Self(3);
    pub const ADMINISTRATIVELY_DOWN: Self = Self(7);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timers {
    pub desired_min_tx: Duration,
    pub required_min_rx: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ControlPacket {
    pub state: BfdState,
    pub diagnostic: Diagnostic,
    pub is_poll: bool,
    pub is_final: bool,
    pub is_control_plane_independent: bool,
    pub wants_demand_mode: bool,
    pub multiplier: u8,
    pub my_discriminator: u32,
    pub your_discriminator: u32,
    pub timers: Timers,
}

impl ControlPacket {
    pub const LENGTH: usize = 24;

    /// Returns `None` for a packet that section 6.8.6 discards in any session.
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let words = bytes.first_chunk::<{ Self::LENGTH }>()?.as_chunks::<4>().0;
        let [first, flags, multiplier, length] = words[0];
        let word = |index: usize| u32::from_be_bytes(words[index]);
        let interval = |index| Duration::from_micros(word(index).into());
        let packet = Self {
            state: [BfdState::AdminDown, BfdState::Down, BfdState::Init, BfdState::Up]
                [usize::from(flags >> 6)],
            diagnostic: Diagnostic(first & 0x1f),
            is_poll: flags & POLL != 0,
            is_final: flags & FINAL != 0,
            is_control_plane_independent: flags & CONTROL_PLANE_INDEPENDENT != 0,
            wants_demand_mode: flags & DEMAND != 0,
            multiplier,
            my_discriminator: word(1),
            your_discriminator: word(2),
            timers: Timers { desired_min_tx: interval(3), required_min_rx: interval(4) },
        };
        let is_valid = first >> 5 == VERSION
            && (Self::LENGTH..=bytes.len()).contains(&length.into())
            && multiplier != 0
            && flags & (AUTHENTICATED | MULTIPOINT) == 0
            && packet.my_discriminator != 0
            && (packet.your_discriminator != 0
                || matches!(packet.state, BfdState::Down | BfdState::AdminDown));
        is_valid.then_some(packet)
    }

    pub fn to_bytes(self) -> [u8; Self::LENGTH] {
        let flag = |is_set, bit| if is_set { bit } else { 0 };
        let flags = (self.state as u8) << 6
            | flag(self.is_poll, POLL)
            | flag(self.is_final, FINAL)
            | flag(self.is_control_plane_independent, CONTROL_PLANE_INDEPENDENT)
            | flag(self.wants_demand_mode, DEMAND);
        let micros = |time: Duration| u32::try_from(time.as_micros()).unwrap_or(u32::MAX);
        let words = [
            [VERSION << 5 | self.diagnostic.0, flags, self.multiplier, Self::LENGTH as u8],
            self.my_discriminator.to_be_bytes(),
            self.your_discriminator.to_be_bytes(),
            micros(self.timers.desired_min_tx).to_be_bytes(),
            micros(self.timers.required_min_rx).to_be_bytes(),
            [0; 4],
        ];
        std::array::from_fn(|index| words[index / 4][index % 4])
    }
}
