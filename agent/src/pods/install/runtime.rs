//! How each container runtime can be made to run our hook.

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Runtime {
    /// Whether it runs NRI 0.1 plugins. Versions newer than we know are assumed not to.
    pub has_nri: bool,
    /// Whether it appends the plugins of `<network>/*.conf` to a CNI's chain.
    pub has_drop_ins: bool,
}

impl Runtime {
    /// Parses what the kubelet reports, such as `containerd://2.1.4-k3s1`.
    pub fn of(reported: &str) -> Self {
        let (name, version) = reported.split_once("://").unwrap_or_default();
        let mut numbers =
            version.trim_start_matches('v').split('.').map(|n| n.parse().unwrap_or(0));
        let version: (u32, u32) = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
        Self {
            has_nri: name == "containerd" && matches!(version, (1, 5..=6) | (2, 0..=4)),
            has_drop_ins: match name {
                "containerd" => version >= (2, 1),
                "cri-o" => version >= (1, 33),
                _ => false,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_runtime_is_known_by_its_version() {
        for (reported, has_nri, has_drop_ins) in [
            ("containerd://1.6.20~ds1", true, false),
            ("containerd://1.7.28", false, false),
            ("containerd://2.0.5", true, false),
            ("containerd://v2.3.4-k3s1", true, true),
            ("containerd://2.10.0", false, true),
            ("cri-o://1.32.1", false, false),
            ("cri-o://1.34.0", false, true),
            ("docker://28.0.0", false, false),
            ("", false, false),
        ] {
            assert_eq!(Runtime::of(reported), Runtime { has_nri, has_drop_ins }, "{reported}");
        }
    }
}
