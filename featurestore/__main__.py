from featurestore._cli import main

main(prog_name="featurestore")
