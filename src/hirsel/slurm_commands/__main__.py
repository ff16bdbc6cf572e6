from hirsel.slurm_commands.main import main

main()
