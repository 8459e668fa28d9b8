// The kernel's nodes, from each input's `raw_`.
#each nodes
let $name: $Word = $expression;
#end
