//! A packet test is a table of rows, run in order through one node.

use lodestone_ebpf::DropReason;

use crate::build::Packet;
use crate::rig::{Node, Outcome, Variant};

pub trait IntoFrame {
    fn frame(self) -> Vec<u8>;
}

impl IntoFrame for Packet {
    fn frame(self) -> Vec<u8> {
        self.bytes()
    }
}

impl IntoFrame for Vec<u8> {
    fn frame(self) -> Vec<u8> {
        self
    }
}

pub struct Given {
    description: &'static str,
    from_wire: bool,
    frame: Vec<u8>,
}

pub struct Row(Given, Outcome);

pub fn from_wire(description: &'static str, frame: impl IntoFrame) -> Given {
    Given { description, from_wire: true, frame: frame.frame() }
}

pub fn from_pod(description: &'static str, frame: impl IntoFrame) -> Given {
    Given { description, from_wire: false, frame: frame.frame() }
}

impl Given {
    pub fn stays_untouched(self) -> Row {
        let frame = self.frame.clone();
        self.passes_as(frame)
    }

    pub fn passes_as(self, frame: impl IntoFrame) -> Row {
        Row(self, Outcome::Passed(frame.frame()))
    }

    pub fn turns_round_as(self, frame: impl IntoFrame) -> Row {
        Row(self, Outcome::Turned(frame.frame()))
    }

    pub fn gets_dropped(self, reason: DropReason) -> Row {
        Row(self, Outcome::Dropped(reason))
    }
}

#[track_caller]
pub fn check(node: &mut Node, variant: Variant, rows: impl IntoIterator<Item = Row>) {
    for Row(Given { description, from_wire, frame }, expected) in rows {
        let outcome = if from_wire { node.receive(&frame) } else { node.transmit(&frame) };
        assert!(
            outcome == expected,
            "{description} ({variant:?})\n     got {outcome:02x?}\nexpected {expected:02x?}"
        );
    }
}
