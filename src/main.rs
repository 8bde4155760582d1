fn main() {
    zrl::cli::main()
}
