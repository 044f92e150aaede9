//! A randomised test of binding, with crashes between any two writes and caches that lag. After
//! every step, a ledger that sees only the store checks that no address is lost, changed or given
//! twice.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use lodestone_api::condition::BOUND;
use lodestone_api::{ClaimPhase, PublicIP, PublicIPClaim};
use serde_json::{Value, json};

use super::objects::*;
use super::replica::Replica;
use super::store::{Store, key_of};
use crate::engine::Job;
use crate::object::{Key, Kind};
use crate::view::{ClaimExt, PublicIPExt};
use crate::write::Outcome;

const RANGES: [&str; 2] = ["192.0.2.1-192.0.2.5", "2001:db8::1-2001:db8::3"];
const STEPS: usize = 1500;
const WATCHED: [Kind; 4] = [Kind::Claim, Kind::PublicIP, Kind::Class, Kind::Service];

/// The seeds to run. Set `MODEL_SEEDS=5000` for a longer search.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("MODEL_SEEDS").map_or(40, |count| count.parse().unwrap())
}

/// The stage of a write in flight. Checking its preconditions, applying it and reading its reply
/// are separate steps, so that other steps can come between them.
enum WriteStage {
    Decided,
    Permitted,
    Landed(Outcome),
}

struct Leader {
    replica: Replica,
    writes: Vec<(Job, WriteStage)>,
}

#[derive(Default)]
struct Ledger {
    /// For each address that a claim was told of: the claim, and its UID.
    owners: BTreeMap<String, (Key, Value)>,
    grants: usize,
}

impl Ledger {
    fn check(&mut self, store: &Store) {
        let live = |claim: &&Value| claim["metadata"]["deletionTimestamp"].is_null();
        for claim in store.all(Kind::Claim).filter(live) {
            let owner = (key_of(claim), claim["metadata"]["uid"].clone());
            for bound in claim["status"]["publicIPs"].as_array().into_iter().flatten() {
                let name = bound["name"].as_str().unwrap();
                let first = self.owners.insert(name.into(), owner.clone());
                assert!(
                    first.as_ref().is_none_or(|first| *first == owner),
                    "{name} is given twice"
                );
                self.grants += usize::from(first.is_none());
            }
            let had = self.owners.values().filter(|known| **known == owner).count();
            assert!(had <= 1 + usize::from(claim["spec"]["family"] == "Dual"), "{owner:?} changed");
        }
        self.owners.retain(|name, (key, uid)| {
            let claim =
                store.get(Kind::Claim, key).filter(|claim| claim["metadata"]["uid"] == *uid);
            let spec = &store.get(Kind::PublicIP, &Key::new("", name));
            let spec = &spec.unwrap_or_else(|| panic!("{name} is lost"))["spec"];
            let claim_ref = &spec["claimRef"];
            if claim.filter(live).is_some() {
                assert!(
                    claim_ref["uid"] == *uid && claim_ref["releasedAt"].is_null(),
                    "{name} is taken"
                );
                return true;
            }
            let is_kept = spec["reclaimPolicy"] == "Retain" && claim_ref["reserved"] != true;
            assert!(!is_kept || claim_ref["uid"] == *uid, "{name} left Released by itself");
            is_kept
        });
    }
}

struct World {
    random: Rng,
    store: Store,
    leaders: Vec<Leader>,
    ledger: Ledger,
}

impl World {
    fn new(seed: u64, leaders: usize) -> Self {
        let mut store = Store::default();
        populate(&mut store);
        store.create(Kind::Class, default_class(&RANGES));
        let reserved = json!({"namespace": TENANT, "name": "c0"});
        let spec = json!({"spec": {"reclaimPolicy": "Retain"}});
        store.create(Kind::PublicIP, with(public_ip("192.0.2.9", reserved), spec));
        let leader =
            |_| Leader { replica: Replica::start(&store, false).with_an_agent(), writes: vec![] };
        let leaders = (0..leaders).map(leader).collect();
        Self { random: Rng::with_seed(seed), store, leaders, ledger: Ledger::default() }
    }

    fn run(mut self) -> Self {
        for _ in 0..STEPS {
            let version = self.store.version;
            match self.random.u8(..100) {
                0..7 => self.operate(),
                _ => self.advance(),
            }
            if self.store.version != version {
                self.ledger.check(&self.store);
            }
        }
        self
    }

    /// Makes one random change, as a tenant or an admin would.
    fn operate(&mut self) {
        let Self { random, store, ledger, .. } = self;
        let key =
            Key::new(random.choice([TENANT, RIVAL]).unwrap(), &format!("c{}", random.u8(..4)));
        let some_address = random.choice(store.typed::<PublicIP>(Kind::PublicIP)).unwrap();
        let address_key = Key::of(&some_address.metadata);
        let class = Key::new("", "public");
        match random.u8(..20) {
            0..7 => {
                let family = random.choice(["IPv4", "IPv4", "IPv6", "Dual"]);
                store.create(
                    Kind::Claim,
                    object(&key.namespace, &key.name, json!({"family": family})),
                )
            }
            7 => {
                let spec = json!({"family": "Dual", "publicIPNames": [address_key.name]});
                store.create(Kind::Claim, object(&key.namespace, &key.name, spec))
            }
            8..12 => store.delete(Kind::Claim, &key),
            12 => store.patch(Kind::Claim, &key, &json!({"spec": {"family": "Dual"}})),
            13 => {
                let range = random.choice(["192.0.2.1-192.0.2.5", "192.0.2.4-192.0.2.8"]);
                let policy = random.choice(["Retain", "Delete"]);
                let spec = json!({
                    "reclaimPolicy": policy,
                    "parameters": {"addresses": [range, RANGES[1]]},
                });
                store.patch(Kind::Class, &class, &json!({"spec": spec}))
            }
            14 => store.create(Kind::Service, service(&key.name, &key.name, 80)),
            15 => store.delete(Kind::Service, &Key::new(TENANT, &key.name)),
            16 if is_settled(store, &key) => {
                store.delete(Kind::Claim, &key);
                store.patch(Kind::Claim, &key, &json!({"metadata": {"finalizers": null}}))
            }
            _ if some_address.is_released() => {
                ledger.owners.remove(&address_key.name);
                match random.bool() {
                    true => store.patch(
                        Kind::PublicIP,
                        &address_key,
                        &json!({"spec": {"claimRef": null}}),
                    ),
                    false => store.delete(Kind::PublicIP, &address_key),
                }
            }
            _ => return,
        };
    }

    /// Advances one random leader by one small step.
    fn advance(&mut self) {
        let Self { random, store, leaders, .. } = self;
        let chosen = random.usize(..leaders.len());
        let Leader { replica, writes } = &mut leaders[chosen];
        replica.now.monotonic += Duration::from_millis(20);
        match random.u8(..100) {
            0 => {
                writes.clear();
                *replica = Replica::start(store, false).with_an_agent();
            }
            1 => replica.list(store, random.choice(WATCHED).unwrap()),
            2..20 => _ = replica.watch(store, random.choice(WATCHED).unwrap(), random.usize(1..12)),
            20..45 => writes.extend(replica.next_job().map(|job| (job, WriteStage::Decided))),
            _ if writes.is_empty() => {}
            _ => {
                let (job, stage) = writes.swap_remove(random.usize(..writes.len()));
                let lost_reply = random.u8(..20) == 0;
                let next = match stage {
                    WriteStage::Decided if store.permits(&job.write) => WriteStage::Permitted,
                    WriteStage::Decided => WriteStage::Landed(Outcome::Stale),
                    WriteStage::Permitted => WriteStage::Landed(store.perform(&job.write)),
                    WriteStage::Landed(_) if lost_reply => {
                        WriteStage::Landed(Outcome::Failed("timeout".into()))
                    }
                    WriteStage::Landed(outcome) => {
                        return replica.engine.finish(job, outcome, replica.now);
                    }
                };
                writes.push((job, next));
            }
        }
    }

    /// Lets one leader finish the work, and checks that another would find nothing to do.
    fn run_until_idle(&mut self) -> (Vec<PublicIPClaim>, Vec<PublicIP>) {
        let Leader { mut replica, writes } = self.leaders.swap_remove(0);
        for (job, _) in writes {
            replica.engine.finish(job, Outcome::Failed("timeout".into()), replica.now);
        }
        let rests = (0..10_000).any(|_| {
            let stepped = replica.step(&mut self.store);
            self.ledger.check(&self.store);
            !stepped
        });
        assert!(rests, "the engine never comes to rest");
        let rested = self.store.objects.clone();
        Replica::start(&self.store, false).with_an_agent().settle(&mut self.store);
        for kind in WATCHED {
            for (key, object) in rested.get(&kind).into_iter().flatten() {
                let later = self.store.get(kind, key).unwrap_or(&Value::Null);
                assert!(
                    normalized(later) == normalized(object),
                    "the leader missed a change:\n{object}\n{later}"
                );
            }
        }
        (self.store.typed(Kind::Claim), self.store.typed(Kind::PublicIP))
    }
}

/// Whether the claim is fully bound. Only such claims are removed by force, because one removed in
/// the middle of binding looks like one that is yet to be restored, and its address is kept for it.
fn is_settled(store: &Store, key: &Key) -> bool {
    let (claims, public_ips) =
        (store.typed::<PublicIPClaim>(Kind::Claim), store.typed(Kind::PublicIP));
    claims.iter().any(|claim| {
        let mut held = public_ips.iter().filter(|public_ip| claim.holds(public_ip));
        Key::of(&claim.metadata) == *key && claim.is(BOUND) && held.all(PublicIP::was_seen_bound)
    })
}

/// The object without its version and its conditions' reasons, since a claim that waits for two
/// reasons may give either.
fn normalized(object: &Value) -> Value {
    let conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    let conditions: Vec<_> = conditions.map(|condition| &condition["status"]).collect();
    let blur = json!({"metadata": {"resourceVersion": null}, "status": {"conditions": conditions}});
    with(object.clone(), blur)
}

/// Runs `test` for every seed. Each run returns how many cases it checked, so that a model which
/// exercises nothing fails.
pub fn for_each_seed(test: impl Fn(u64) -> usize + std::panic::RefUnwindSafe) {
    let run =
        |seed| std::panic::catch_unwind(|| test(seed)).unwrap_or_else(|_| panic!("seed {seed}"));
    let events: usize = seeds().map(run).sum();
    assert!(events > 2 * seeds().count(), "the runs had only {events} events to check");
}

#[test]
fn crashes_and_stale_caches_lose_double_and_leak_nothing() {
    for_each_seed(|seed| {
        let mut world = World::new(seed, 1).run();
        let (claims, public_ips) = world.run_until_idle();
        let is_bound = |public_ip: &&PublicIP| public_ip.binding().is_some_and(|to| !to.reserved);
        for public_ip in public_ips.iter().filter(is_bound) {
            let held = claims.iter().any(|claim| claim.holds(public_ip));
            assert!(held, "leaked: {}", json!(public_ip));
        }
        assert!(claims.iter().all(|claim| claim.phase() != ClaimPhase::Lost));
        world.ledger.grants
    });
}

/// Binding must stay safe even if leader election fails completely.
#[test]
fn three_leaders_at_once_lose_and_double_nothing() {
    for_each_seed(|seed| {
        let mut world = World::new(seed, 3).run().run();
        let (claims, _) = world.run_until_idle();
        assert!(claims.iter().all(|claim| claim.phase() != ClaimPhase::Lost));
        world.ledger.grants
    });
}

/// Describes each PublicIP's claim and release time, and each claim's addresses.
fn holdings(store: &Store) -> BTreeSet<String> {
    let holding = |p: &Value| {
        let claim = &p["spec"]["claimRef"];
        format!("{} {} {} {}", key_of(p), claim["namespace"], claim["name"], claim["releasedAt"])
    };
    let claimed = |c: &Value| format!("{} {}", key_of(c), c["status"]["publicIPs"]);
    store.all(Kind::PublicIP).map(holding).chain(store.all(Kind::Claim).map(claimed)).collect()
}

#[test]
fn a_backup_restored_in_any_order_gives_everyone_the_same_addresses() {
    for_each_seed(|seed| {
        let mut world = World::new(seed, 1).run();
        world.store.all(Kind::Service).map(key_of).collect::<Vec<_>>().iter().for_each(|key| {
            world.store.delete(Kind::Service, key);
        });
        world.run_until_idle();
        let World { mut random, store: old, ledger, .. } = world;
        let kinds = [Kind::Class, Kind::Claim, Kind::PublicIP].into_iter();
        let mut backup: Vec<_> =
            kinds.flat_map(|kind| old.all(kind).map(move |o| (kind, o))).collect();
        random.shuffle(&mut backup);

        let mut store = Store { version: old.version, ..Store::default() };
        populate(&mut store);
        let mut leader = Replica::start(&store, true).with_an_agent();
        for (kind, object) in backup {
            store.create(kind, with(object.clone(), json!({"status": null})));
            (0..random.u8(..8)).for_each(|_| _ = leader.step(&mut store));
        }
        leader.settle(&mut store);
        assert_eq!(holdings(&store), holdings(&old));
        ledger.grants
    });
}
