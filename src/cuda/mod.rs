//! Cast and clip on your own cudarc buffers and streams.
