mod counting {
    pub struct Tally(pub u64);

    impl Tally {
        #[inline(never)]
        pub fn add_words(&mut self, text: &str) {
            self.0 += text.split(' ').map(|word| word.len() as u64).sum::<u64>();
        }
    }
}

fn main() {
    let mut tally = counting::Tally(0);
    std::env::args().for_each(|argument| tally.add_words(&argument));
    println!("{}", tally.0);
}
