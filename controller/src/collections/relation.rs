//! A one-to-many index.

use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeBounds};

/// A secondary index: for each `A`, the `B`s that refer to it.
pub struct Relation<A, B>(BTreeMap<A, Referrers<B>>);

/// Most keys have one referrer, and a `BTreeSet` would allocate room for eleven.
enum Referrers<B> {
    One(B),
    Many(BTreeSet<B>),
}

impl<B: Ord + Clone> Referrers<B> {
    fn iter(&self) -> impl Iterator<Item = &B> {
        let (one, many) = match self {
            Self::One(one) => (Some(one), None),
            Self::Many(many) => (None, Some(many)),
        };
        one.into_iter().chain(many.into_iter().flatten())
    }

    fn insert(&mut self, new: &B) {
        match self {
            Self::One(one) if one == new => {}
            Self::One(one) => *self = Self::Many([one.clone(), new.clone()].into()),
            Self::Many(many) => _ = many.insert(new.clone()),
        }
    }

    /// Returns whether `old` was the last referrer.
    fn remove(&mut self, old: &B) -> bool {
        match self {
            Self::One(one) => one == old,
            Self::Many(many) => many.remove(old) && many.is_empty(),
        }
    }
}

impl<A, B> Default for Relation<A, B> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<A: Ord, B: Ord + Clone> Relation<A, B> {
    pub fn get<'a, Q>(&'a self, a: &Q) -> impl Iterator<Item = &'a B> + use<'a, A, B, Q>
    where
        A: Borrow<Q>,
        Q: Ord + ?Sized,
    {
        self.0.get(a).into_iter().flat_map(Referrers::iter)
    }

    pub fn all(&self) -> impl Iterator<Item = &B> {
        self.0.values().flat_map(Referrers::iter)
    }

    pub fn range(&self, range: Range<A>) -> impl Iterator<Item = &B> {
        self.0.range(range).flat_map(|(_, referrers)| referrers.iter())
    }

    pub fn keys(&self, range: impl RangeBounds<A>) -> impl Iterator<Item = &A> {
        self.0.range(range).map(|(a, _)| a)
    }

    /// Records that `b` referred to `old`, and now refers to `new`.
    pub fn relink(
        &mut self,
        b: &B,
        old: impl IntoIterator<Item = A>,
        new: impl IntoIterator<Item = A>,
    ) {
        for a in old {
            if self.0.get_mut(&a).is_some_and(|referrers| referrers.remove(b)) {
                self.0.remove(&a);
            }
        }
        for a in new {
            self.0
                .entry(a)
                .and_modify(|all| all.insert(b))
                .or_insert_with(|| Referrers::One(b.clone()));
        }
    }
}
