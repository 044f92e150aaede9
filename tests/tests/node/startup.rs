//! An agent that cannot work says why, in one line.

use crate::site::Site;

#[track_caller]
fn startup_error(wrapper: &[&str]) -> String {
    // Without a timeout, an agent that starts after all would hang the test.
    let wrapper = [&["timeout", "60"], wrapper].concat();
    let output = Site::new().agent_command(&wrapper, "run").output().unwrap();
    assert!(!output.status.success());
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(printed.lines().count(), 1, "{printed}");
    printed
}

#[test]
fn a_missing_capability_is_named() {
    let line = startup_error(&["setpriv", "--bounding-set=-bpf,-net_raw", "--inh-caps=-all"]);
    assert!(line.contains("lacks the capabilities NET_RAW, BPF;"), "{line}");
}

#[test]
fn an_old_kernel_is_named() {
    let line = startup_error(&["setarch", "--uname-2.6"]);
    assert!(line.contains("needs Linux 6.1 or later, and this is 2.6."), "{line}");
}
