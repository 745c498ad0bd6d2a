//! Packs copies of experts into bins, which are nodes or ranks, so that the fullest is as light as it can
//! be. The heaviest copies go first, each to the lightest bin, and then pairs are swapped while that helps.

/// One copy of an expert, with the rows that it gets.
#[derive(Clone, Copy, Debug)]
pub struct Replica {
    pub expert: usize,
    pub rows: f64,
}

pub struct Bin {
    ranks: usize,
    slots: usize,
    pub replicas: Vec<Replica>,
    rows: f64,
    /// By expert: how many of its copies are here.
    counts: Vec<u16>,
}

impl Bin {
    pub fn new(ranks: usize, slots: usize, experts: usize) -> Self {
        Self { ranks, slots, replicas: Vec::new(), rows: 0.0, counts: vec![0; experts] }
    }

    /// The rows of each of its ranks, if it had `more`.
    fn level(&self, more: f64) -> f64 {
        (self.rows + more) / self.ranks as f64
    }

    fn count(&self, replica: &Replica) -> usize {
        self.counts[replica.expert].into()
    }

    /// A rank holds at most one copy of an expert.
    fn admits(&self, replica: &Replica) -> bool {
        self.count(replica) < self.ranks
    }

    fn add(&mut self, replica: Replica) {
        self.rows += replica.rows;
        self.counts[replica.expert] += 1;
        self.replicas.push(replica);
    }

    fn remove(&mut self, index: usize) -> Replica {
        let replica = self.replicas.swap_remove(index);
        self.rows -= replica.rows;
        self.counts[replica.expert] -= 1;
        replica
    }
}

/// The bins must have a slot for each replica. An expert's copies are spread evenly over the bins. A copy
/// is left out only if every bin with a free slot has that expert on all of its ranks. The search for
/// swaps looks at about `most_pairs` pairs at most.
pub fn pack(mut replicas: Vec<Replica>, bins: &mut [Bin], most_pairs: usize) {
    let mut copies = vec![0; bins[0].counts.len()];
    replicas.iter().for_each(|replica| copies[replica.expert] += 1);
    // An expert with several copies needs as many bins, so it must not come when few have room.
    let is_single = |replica: &Replica| copies[replica.expert] == 1;
    replicas.sort_by(|a, b| is_single(a).cmp(&is_single(b)).then(b.rows.total_cmp(&a.rows)));
    for replica in replicas {
        let open =
            bins.iter_mut().filter(|bin| bin.replicas.len() < bin.slots && bin.admits(&replica));
        let spread = |bin: &Bin| bin.count(&replica) as f64 / bin.ranks as f64;
        let best = open.min_by(|a, b| {
            spread(a).total_cmp(&spread(b)).then(a.level(0.0).total_cmp(&b.level(0.0)))
        });
        best.into_iter().for_each(|bin| bin.add(replica));
    }
    // The first swaps gain the most, so a limit on them costs little.
    let all: usize = bins.iter().map(|bin| bin.replicas.len()).sum();
    let pairs = all * all.div_ceil(bins.len());
    for _ in 0..(16 * bins.len()).min(most_pairs / pairs.max(1)) {
        if !relieve_fullest(bins) {
            break;
        }
    }
}

/// Makes the swap that leaves the fullest bin and its partner lightest. Returns false if none helps.
fn relieve_fullest(bins: &mut [Bin]) -> bool {
    let by_level = |&a: &usize, &b: &usize| bins[a].level(0.0).total_cmp(&bins[b].level(0.0));
    let fullest = (0..bins.len()).max_by(by_level).expect("there is a bin");
    let from = &bins[fullest];
    // A copy may go only to a bin with fewer copies of its expert, so that they stay as evenly spread.
    let may_move = |replica: &Replica, from: &Bin, to: &Bin| {
        to.admits(replica) && to.count(replica) < from.count(replica)
    };
    let (mut lowest, mut best) = (from.level(0.0) * (1.0 - 1e-9), None);
    for (partner, to) in bins.iter().enumerate() {
        for (given, ours) in from.replicas.iter().enumerate().filter(|it| may_move(it.1, from, to))
        {
            for (taken, theirs) in to.replicas.iter().enumerate() {
                let shift = ours.rows - theirs.rows;
                let level = from.level(-shift).max(to.level(shift));
                if level < lowest && may_move(theirs, to, from) {
                    (lowest, best) = (level, Some((partner, given, taken)));
                }
            }
        }
    }
    let Some((partner, given, taken)) = best else { return false };
    let (ours, theirs) = (bins[fullest].remove(given), bins[partner].remove(taken));
    bins[fullest].add(theirs);
    bins[partner].add(ours);
    true
}
