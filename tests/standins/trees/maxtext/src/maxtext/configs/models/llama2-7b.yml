base_emb_dim: 4096
base_num_decoder_layers: 32
