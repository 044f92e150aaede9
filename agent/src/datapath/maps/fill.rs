//! How full the maps are.

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fill {
    pub map: &'static str,
    pub used: u32,
    pub room: u32,
    /// The chart value to raise for more room.
    pub setting: &'static str,
}

impl Fill {
    pub fn of_flows(map: &'static str, used: u32, room: u32) -> Self {
        Self { map, used, room, setting: "agent.maxFlows" }
    }

    pub fn of_addresses(map: &'static str, used: usize, room: u32) -> Self {
        Self { map, used: used as u32, room, setting: "agent.maxAddresses" }
    }

    /// Warns from 80% full, because a single address can fill only eight ninths of the flow table.
    pub fn warning(&self) -> Option<String> {
        let Self { map, used, room, setting } = *self;
        (u64::from(used) * 5 >= u64::from(room) * 4).then(|| {
            format!("The map {map}, with room for {room}, is filling up: raise {setting}.")
        })
    }
}
