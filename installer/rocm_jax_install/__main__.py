from rocm_jax_install.cli import main

main()
