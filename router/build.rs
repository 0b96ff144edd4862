//! Generates the gRPC client from the contract, without a system `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=../proto/shard.proto");
    let descriptors = protox::compile(["shard.proto"], ["../proto"])?;
    // These fields are large, and so are shared where other messages would be copied.
    tonic_prost_build::configure()
        .bytes(".shardline.v1.ImageRequest")
        .bytes(".shardline.v1.ImageEmbeddings")
        .compile_fds(descriptors)?;
    Ok(())
}
