alias Word_32 = u32;
alias Word_64 = vec2<u32>;
alias Pack_2 = vec2<u32>;
alias Pack_4 = vec4<u32>;
alias Shared = atomic<u32>;

#include arguments
@group(0) @binding(0) var<uniform> arguments: Arguments;
#each bindings
#if written
@group(0) @binding($binding) var<storage, read_write> $buffer: array<$Cell>;
#else
@group(0) @binding($binding) var<storage, read> $buffer: array<$Cell>;
#end
#if staged
var<workgroup> tile_$i: array<$Word, $slots>;
#end
#end

@compute @workgroup_size($threads)
fn castiron(@builtin(workgroup_id) group_id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let group: u32 = group_id.x;
    #include loop
}
