from rho_fsm.cli import main

main()
