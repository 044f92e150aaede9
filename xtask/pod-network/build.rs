#[path = "../../agent-ebpf/compile.rs"]
mod ebpf;

fn main() -> std::process::ExitCode {
    ebpf::compile("pod_network")
}
