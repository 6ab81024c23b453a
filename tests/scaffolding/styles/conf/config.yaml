defaults: [{optimizer: adam}, _self_]
out_dir: out
