//! Reads a spec field by field, and notes every field that is left over, so none is dropped
//! silently.

use std::cell::RefCell;
use std::collections::BTreeSet;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::source::{name, namespace, text};

/// What the import tells the user. A note never quotes an unknown field's value, which may be a
/// password.
#[derive(Default)]
pub struct Notes(RefCell<BTreeSet<String>>);

impl Notes {
    pub fn add(&self, object: &Value, field: &str, note: impl AsRef<str>) {
        let (kind, slash) =
            (text(&object["kind"]), if namespace(object).is_empty() { "" } else { "/" });
        let line = format!(
            "{kind} {}{slash}{}: {field}: {}",
            namespace(object),
            name(object),
            note.as_ref()
        );
        self.0.borrow_mut().insert(line);
    }

    pub fn lines(&self) -> BTreeSet<String> {
        self.0.borrow().clone()
    }

    pub fn spec<'a>(&'a self, object: &'a Value) -> Fields<'a> {
        Fields::new(self, object, "spec".into(), object["spec"].clone())
    }
}

pub struct Fields<'a> {
    notes: &'a Notes,
    object: &'a Value,
    path: String,
    rest: Map<String, Value>,
}

impl<'a> Fields<'a> {
    fn new(notes: &'a Notes, object: &'a Value, path: String, value: Value) -> Self {
        if !value.is_object() && !value.is_null() {
            notes.add(object, &path, "It is not an object.");
        }
        let rest = if let Value::Object(fields) = value { fields } else { Map::new() };
        Self { notes, object, path, rest }
    }

    pub fn note(&self, field: &str, note: impl AsRef<str>) {
        self.notes.add(self.object, &format!("{}.{field}", self.path), note);
    }

    pub fn take<T: DeserializeOwned>(&mut self, field: &str) -> Option<T> {
        let value = self.rest.remove(field).filter(|value| !value.is_null())?;
        serde_json::from_value(value)
            .inspect_err(|_| self.note(field, "Its value is of the wrong type."))
            .ok()
    }

    pub fn text(&mut self, field: &str) -> Option<String> {
        Some(self.take::<String>(field)?.trim().to_owned()).filter(|text| !text.is_empty())
    }

    pub fn list<T: DeserializeOwned>(&mut self, field: &str) -> Vec<T> {
        self.take(field).unwrap_or_default()
    }

    pub fn nested(&mut self, field: &str) -> Self {
        let value = self.rest.remove(field).unwrap_or_default();
        Self::new(self.notes, self.object, format!("{}.{field}", self.path), value)
    }

    pub fn each(&mut self, field: &str) -> Vec<Self> {
        let values: Vec<Value> = self.list(field);
        let item = |(number, value)| {
            Self::new(self.notes, self.object, format!("{}.{field}[{number}]", self.path), value)
        };
        values.into_iter().enumerate().map(item).collect()
    }

    /// Discards fields that make no difference to Lodestone, without a note.
    pub fn skip(&mut self, fields: &[&str]) {
        self.rest.retain(|field, _| !fields.contains(&&**field));
    }

    /// Adds one note, and discards the remaining fields so that they get no notes of their own.
    pub fn give_up(&mut self, field: &str, note: impl AsRef<str>) {
        self.note(field, note);
        self.rest.clear();
    }
}

impl Drop for Fields<'_> {
    fn drop(&mut self) {
        let says_something = |value: &Value| match value {
            Value::Null | Value::Bool(false) => false,
            Value::String(text) => !text.is_empty(),
            Value::Array(items) => !items.is_empty(),
            Value::Object(fields) => !fields.is_empty(),
            _ => true,
        };
        for (field, _) in self.rest.iter().filter(|(_, value)| says_something(value)) {
            self.note(field, "Lodestone has no such setting.");
        }
    }
}
