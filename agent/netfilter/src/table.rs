//! Keeps our nftables table in line with a [`Policy`], and reads what it has dropped.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, Result};
use lodestone_ebpf::DropReason;
use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP};
use netlink_packet_netfilter::NetfilterMessageInner;
use netlink_packet_netfilter::nftables::{
    NfTablesMessage as Message, RuleAttribute, RuleMessage, SetElementList, SetElementMessage,
};

use crate::expression::{IpVersion, Rule};
use crate::messages::{
    TABLE, changes, commit, counter, delete_table, elements, inet, new_chain, table,
};
use crate::policy::Policy;
use crate::ruleset::{DROPS, Ruleset, octets, pods_set};
use crate::socket::{Netfilter, request};

/// Packets of one pod's address that the rules have dropped.
pub struct Dropped {
    pub pod: IpAddr,
    pub reason: DropReason,
    pub packets: u64,
}

#[derive(Default)]
pub struct Table {
    /// The socket stays open, as closing it after a change waits for the kernel to free the old
    /// rules.
    socket: Option<Netfilter>,
    /// The rules that the kernel has, or `None` if they are not known.
    written: Option<Ruleset>,
    /// The counters as they were last read, by chain and pod.
    counts: BTreeMap<(&'static str, IpAddr), u64>,
    dropped: Vec<Dropped>,
}

impl Table {
    pub fn is_written(&self) -> bool {
        self.written.is_some()
    }

    /// Writes the policy in one transaction. If the table's contents are known, only changes are
    /// sent.
    pub fn write(&mut self, policy: &Policy) -> Result<()> {
        let desired = Ruleset::of(policy);
        // Rewriting a chain resets its counters, so they are read first.
        self.read_rules();
        let counting = DROPS[0].label();
        let changed = self.written.take().is_some_and(|old| {
            if old.chains[counting] != desired.chains[counting] {
                self.counts.clear();
            }
            self.with_socket(|socket| commit(socket, changes(&old, &desired))).is_ok()
        });
        if !changed {
            self.counts.clear();
            let mut messages = delete_table();
            messages.push(Message::NewTable(table()));
            messages.extend(desired.chains.keys().map(|name| new_chain(name)));
            messages.extend(changes(&Ruleset::default(), &desired));
            self.with_socket(|socket| commit(socket, messages)).context(
                "cannot add our nftables rules; that takes nft_ct, nft_nat and nft_fib_inet",
            )?;
        }
        self.written = Some(desired);
        Ok(())
    }

    /// Reads the counters, and forgets what was written if another program has changed it.
    pub fn check(&mut self) {
        let lengths = self.read_rules();
        self.written = self.written.take().filter(|written| {
            let has_its_rules = |(name, rules): (&&str, &Vec<Rule>)| {
                lengths.get(*name).copied().unwrap_or(0) == rules.len()
            };
            let has_its_pods = |family| {
                let set = pods_set(family);
                self.count_elements(&set) == written.sets[&set].elements.len()
            };
            written.chains.iter().all(has_its_rules)
                && IpVersion::BOTH.into_iter().all(has_its_pods)
        });
    }

    /// Returns the drops that have been read since the last call.
    pub fn take_dropped(&mut self) -> Vec<Dropped> {
        std::mem::take(&mut self.dropped)
    }

    /// Reads the drop counters, and returns how many rules each chain has.
    fn read_rules(&mut self) -> BTreeMap<String, usize> {
        let mut lengths = BTreeMap::new();
        let all = RuleMessage { attributes: vec![RuleAttribute::Table(TABLE.into())] };
        for message in self.dump(Message::GetRule(all)) {
            let Message::NewRule(RuleMessage { attributes }) = message else { continue };
            let chain = attributes.iter().find_map(|attribute| match attribute {
                RuleAttribute::Chain(chain) => Some(chain.clone()),
                _ => None,
            });
            let reason = DROPS.into_iter().find(|reason| chain.as_deref() == Some(reason.label()));
            if let Some((reason, (pod, count))) = reason.zip(counter(&attributes)) {
                let before = self.counts.insert((reason.label(), pod), count).unwrap_or(0);
                let packets = count.saturating_sub(before);
                self.dropped.extend((packets > 0).then_some(Dropped { pod, reason, packets }));
            }
            *lengths.entry(chain.unwrap_or_default()).or_default() += 1;
        }
        lengths
    }

    fn count_elements(&mut self, set: &str) -> usize {
        let attributes = vec![SetElementList::Table(TABLE.into()), SetElementList::Set(set.into())];
        let messages = self.dump(Message::GetSetElement(SetElementMessage { attributes }));
        let attributes = messages.into_iter().flat_map(|message| match message {
            Message::NewSetElement(message) => message.attributes,
            _ => Vec::new(),
        });
        let length = |attribute| match attribute {
            SetElementList::Elements(elements) => elements.len(),
            _ => 0,
        };
        attributes.map(length).sum()
    }

    /// Returns no messages if the table does not exist.
    fn dump(&mut self, get: Message) -> Vec<Message> {
        let mut messages = Vec::new();
        let keep = |message| {
            if let NetfilterMessageInner::NfTables(message) = message {
                messages.push(message);
            }
        };
        let read =
            self.with_socket(|socket| socket.exchange(&[request(inet(), get, NLM_F_DUMP)], keep));
        read.map(|()| messages).unwrap_or_default()
    }

    /// A socket that has failed may still hold unread answers, so it is not reused.
    fn with_socket(&mut self, work: impl FnOnce(&Netfilter) -> Result<()>) -> Result<()> {
        let socket = self.socket.take().map_or_else(Netfilter::open, Ok)?;
        work(&socket)?;
        self.socket = Some(socket);
        Ok(())
    }
}

pub fn exists() -> bool {
    let get = request(inet(), Message::GetTable(table()), NLM_F_ACK);
    Netfilter::open().and_then(|socket| socket.exchange(&[get], drop)).is_ok()
}

pub fn remove() -> Result<()> {
    if !exists() {
        return Ok(());
    }
    commit(&Netfilter::open()?, delete_table()).context("cannot remove our nftables rules")
}

/// Hands a pod's address back to the CNI's masquerade. Fails if the table lacks the address.
pub fn forget_pod(ip: IpAddr) -> Result<()> {
    let set = pods_set(IpVersion { ipv6: ip.is_ipv6() });
    let messages = elements(&set, vec![&(octets(ip), None)], Message::DeleteSetElement);
    commit(&Netfilter::open()?, messages)
}
