use std::path::PathBuf;
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=agent.proto");
    println!("cargo::rerun-if-changed=provisioner.proto");
    tonic_prost_build::configure()
        .btree_map(".")
        .compile_fds(protox::compile(["provisioner.proto"], ["."])?)?;

    let contract = protox::compile(["agent.proto"], ["."])?;
    tonic_prost_build::configure()
        .build_server(false)
        .skip_debug([".lodestone.agent.v1.Password"])
        .compile_fds(contract.clone())?;

    let server = PathBuf::from(env::var("OUT_DIR")?).join("server");
    fs::create_dir_all(&server)?;
    tonic_prost_build::configure()
        .build_client(false)
        .extern_path(".lodestone.agent.v1", "crate::agent")
        .extern_path(".lodestone.agent.v1.Update", "crate::EncodedUpdate")
        .codec_path("crate::encoded::SmallBufferCodec")
        .out_dir(server)
        .compile_fds(contract)?;
    Ok(())
}
